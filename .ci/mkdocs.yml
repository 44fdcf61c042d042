# The manual as a site. `mkdocs serve -f .ci/mkdocs.yml` shows it.
site_name: aliquot
docs_dir: ../docs
site_dir: ../build/site
theme:
  name: material
  font: false
markdown_extensions: [tables, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../runtime]
          options:
            allow_inspection: false
            docstring_options: {warn_missing_types: false, warn_unknown_params: false, warn_missing_args: false}
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - from-ray.md
  - libraries.md
  - upgrading.md
  - Guides:
      - tasks.md
      - actors.md
      - graphs.md
      - objects.md
      - resources.md
      - gpus.md
      - priorities.md
      - environments.md
      - failures.md
      - utilities.md
      - typing.md
      - tune.md
      - observability.md
      - dashboard.md
  - Clusters:
      - cluster.md
      - head-restart.md
      - draining.md
      - jobs.md
      - security.md
      - autoscaler.md
      - slurm.md
      - kubernetes.md
      - ray-cluster.md
      - scale.md
  - Reference:
      - api.md
      - reference.md
      - commands.md
      - glossary.md
      - benchmarks.md
      - benchmarks-ledger.md
  - Internals:
      - architecture.md
      - calling-side.md
