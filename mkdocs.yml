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
