# `tox -e docs` builds the site into site/. docs/site_hooks.py makes the navigation and the generated pages.
site_name: optap
strict: true
use_directory_urls: false # so that site/index.html opens from the disk; only search needs a server
extra_css: [site.css]
hooks: [docs/site_hooks.py]
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, search.highlight]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false}
            filters: ["!^_", "!^test_"]
            members_order: __all__
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # as GitHub makes anchors
