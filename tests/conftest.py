import os
import tempfile

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
_cache = tempfile.TemporaryDirectory(prefix="jaxdata-cache-")
os.environ["JAXDATA_CACHE"] = _cache.name


def pytest_configure(config):
    import hypothesis

    hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
    hypothesis.settings.load_profile("seeded")
