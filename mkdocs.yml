# `make docs` builds the manual and the API reference into build/docs.
site_name: refrt
site_dir: build/docs
strict: true
use_directory_urls: false  # So that the pages can be opened as files.
hooks: [tools/site_pages.py]

validation:
  nav:
    omitted_files: warn
  links:
    anchors: warn

theme:
  name: readthedocs
  highlightjs: false  # The pages then ask no other host for anything.

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 2
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors.

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., capi, conformance]
          options:
            filters: ["!^_", "^__version__$"]
            inherited_members: true
            members_order: alphabetical
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_signature_annotations: true
            show_source: false
