site_name: jaxdata
site_dir: build/site
strict: true
use_directory_urls: false  # so that the site also opens from a folder
exclude_docs: _site/
hooks: [docs/_site/hooks.py]
theme:
  name: readthedocs
validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn
markdown_extensions: [def_list, mkdocs-click, pymdownx.highlight, pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            docstring_style: null
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start: [index.md, tutorial.md, concepts.md, alternatives.md]
  - Convert: [converting.md, token_files.md, chats.md, speech_corpora.md, conversations.md, corpora.md, audio.md, jobs.md]
  - Look after a dataset: [inspecting.md, auditing.md, changing.md, exporting.md, storage.md]
  - Describe a run: [config.md, layouts.md, parts.md, models.md, augmenting.md]
  - Train: [pretraining.md, pods.md, torch.md, trainers.md, resuming.md, post_training.md]
  - Reference:
      - reference/python.md
      - reference/commands.md
      - reference/pipeline-config.md
      - reference/conversion-config.md
      - reference/formats.md
      - reference/parts.md
      - reference/presets.md
      - reference/extend.md
  - Go deeper: [extending.md, performance.md, format.md, architecture.md, CONTRIBUTING.md, CHANGELOG.md]
