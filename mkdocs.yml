site_name: jaxquant
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - Arrays:
      - arrays.md
      - formats.md
      - gradients.md
      - functions.md
  - Models:
      - recipes.md
      - calibration.md
      - errors.md
      - training.md
      - flax.md
  - Shipping:
      - checkpoints.md
      - exchange.md
      - devices.md
  - Figures:
      - accuracy.md
      - performance.md
      - cpus.md
  - Reference:
      - api.md
      - kernels.md
      - migrating.md
      - file-format.md
      - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            separate_signature: true
            filters: ["!^_", "!^bounds$"]
