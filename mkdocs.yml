site_name: hdmv
site_description: Whiten data larger than memory and measure distances in them
theme: readthedocs
exclude_docs: "*.py*"

nav:
  - Start:
      - index.md
      - choosing.md
      - command-line.md
      - inputs.md
      - limits.md
  - Methods:
      - inspect.md
      - whitening.md
      - distances.md
      - simplicial.md
      - distribution.md
      - outliers.md
      - clustering.md
      - covariance.md
      - reduction.md
      - multivariate.md
  - At scale:
      - routes.md
      - gram.md
      - clusters.md
      - safety.md
  - Reference:
      - api.md
      - model-files.md
      - benchmarks.md
      - architecture.md

validation:
  omitted_files: warn
  anchors: warn
  unrecognized_links: warn

markdown_extensions:
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_section_style: list
            extensions: [docs/grouped_names.py]
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
