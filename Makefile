# Each target sets up what it needs in .venv. Python 3.11 or later: make PYTHON=python3.12 test
PYTHON ?= python3
JOBS ?= 2
BIN := .venv/bin

# The targets that need other versions keep an environment each in ENVS, and uv finds or fetches their Python.
ENVS ?= build/envs
UV ?= $(BIN)/uv
TEST_TOOLS := "pytest>=8" "hypothesis>=6.100" "psutil>=6" "matplotlib>=3.9" "av>=18,<19"
# These need no torch and no S3 server. They include the demo.
CORE_TESTS ?= tests/plan tests/layouts tests/store tests/pipeline tests/jax \
	tests/test_jit.py tests/test_conventions.py tests/test_demo.py \
	--ignore tests/store/test_credentials.py --ignore tests/store/test_location.py \
	--ignore tests/pipeline/test_object_storage.py

# The installs below leave Python's bytecode to the first import. Without it, each process of a test starts seconds later.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint docs bench test-trainers test-tunix test-maxtext test-lowest test-newest

demo: .venv/.installed
	$(BIN)/jaxdata demo

test: .venv/.installed-test
	$(BIN)/pytest -n $(JOBS) $(ARGS)

lint: .venv/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Builds the manual and its reference into build/site, and fails on a broken link.
docs: .venv/.installed-test
	$(BIN)/mkdocs build

bench: .venv/.installed-peers
	$(BIN)/python -m benchmarks $(ARGS)

test-trainers: test-tunix test-maxtext .venv/.installed-test
	$(BIN)/pytest tests/torch/test_lightning.py tests/torch/test_huggingface.py

test-tunix: | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.12 $(ENVS)/tunix
	$(UV) pip install --quiet --python $(ENVS)/tunix --editable . $(TEST_TOOLS) google-tunix==0.1.8
	$(ENVS)/tunix/bin/pytest tests/trainers/test_tunix.py

test-maxtext: | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.12 $(ENVS)/maxtext
	$(UV) pip install --quiet --python $(ENVS)/maxtext --editable . $(TEST_TOOLS) "maxtext[tpu]==0.2.7" \
		--overrides tests/trainers/maxtext-overrides.txt
	$(ENVS)/maxtext/bin/pytest tests/trainers/test_maxtext.py

# The lowest version of each requirement in pyproject.toml, beside the oldest transformers that jaxdata takes.
test-lowest: | $(UV)
	$(UV) venv --quiet --clear --python 3.11 $(ENVS)/lowest
	$(UV) pip install --quiet --python $(ENVS)/lowest --resolution lowest-direct --editable . $(TEST_TOOLS) \
		"transformers==4.57.1"
	$(ENVS)/lowest/bin/pytest $(CORE_TESTS) $(ARGS)

test-newest: | $(UV)
	$(UV) venv --quiet --clear --python 3.13 $(ENVS)/newest
	$(UV) pip install --quiet --python $(ENVS)/newest --editable . $(TEST_TOOLS) transformers
	$(ENVS)/newest/bin/pytest $(CORE_TESTS) $(ARGS)

$(BIN)/uv: | $(BIN)/pip
	$(BIN)/pip install --quiet uv

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# Compiling every module of torch and its like would take longer than the rest of the install.
# transformers and Lhotse use only torchaudio's Python, and its compiled parts do not load beside a CPU build of torch.
.venv/.installed-test: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable ".[test]"
	rm -f .venv/lib/python*/site-packages/torchaudio/lib/*.so
	@touch $@ .venv/.installed

# The loaders to compare with. Their own requirements would replace numpy, torch and transformers.
.venv/.installed-peers: .venv/.installed-test
	$(BIN)/pip install --quiet --no-deps --constraint constraints.txt litdata tifffile \
		mosaicml-streaming brotli catalogue python-snappy cramjam zstd zephon backports.zstd optree tenacity
	@touch $@
