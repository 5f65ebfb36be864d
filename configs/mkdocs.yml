# Build the site with: mkdocs build --strict --config-file configs/mkdocs.yml
site_name: torchkernels
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections]
extra_css: [extra.css]
hooks: [../scripts/docs_math.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [..]
          options: { show_source: false, show_bases: false, merge_init_into_class: true, separate_signature: true, heading_level: 3 }
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.arithmatex: { generic: true }
validation: { omitted_files: warn, anchors: warn, unrecognized_links: warn }
nav:
  - Overview: index.md
  - Guides:
      - guides/regression.md
      - guides/kriging.md
      - guides/time-series.md
      - guides/bayesian-optimisation.md
      - guides/deep-kernels.md
      - guides/batches.md
      - fit.md
      - migrating.md
  - Building a model:
      - choosing.md
      - kernels.md
      - own-kernels.md
      - models.md
      - gradients.md
      - sparse.md
  - Fitting and predicting:
      - fitting.md
      - maps.md
      - samples.md
      - large-data.md
  - Accuracy and speed:
      - accuracy.md
      - solver.md
      - performance.md
      - benchmarks.md
      - platforms.md
  - The project:
      - architecture.md
      - api.md
      - changelog.md
