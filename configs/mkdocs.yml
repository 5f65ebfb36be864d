# Build the site with: mkdocs build --strict --config-file configs/mkdocs.yml
site_name: torchkernels
docs_dir: ../docs
site_dir: ../site
use_directory_urls: false
theme:
  name: material
  font: false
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
validation: { anchors: warn, unrecognized_links: warn }
nav:
  - index.md
  - kernels.md
  - choosing.md
  - migrating.md
  - own-kernels.md
  - models.md
  - fitting.md
  - fit.md
  - maps.md
  - samples.md
  - gradients.md
  - sparse.md
  - accuracy.md
  - solver.md
  - large-data.md
  - platforms.md
  - performance.md
  - benchmarks.md
  - architecture.md
  - api.md
  - changelog.md
