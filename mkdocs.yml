site_name: Glasswork
theme:
  name: material
  font: false
exclude_docs: examples/
markdown_extensions:
  - admonition
  - pymdownx.superfences
  - pymdownx.snippets:
      check_paths: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_source: false
            show_root_toc_entry: false
            show_if_no_docstring: true
            inherited_members: false
            docstring_options:
              warnings: false
nav:
  - index.md
  - choosing.md
  - models.md
  - data.md
  - pipelines.md
  - files.md
  - scale.md
  - command-line.md
  - page.md
  - Methods:
      - methods/attribution.md
      - methods/gvar.md
      - methods/vadesc.md
      - methods/bottleneck.md
      - methods/interventions.md
      - methods/fairness.md
      - methods/concepts.md
      - methods/cases.md
      - methods/masks.md
      - methods/treatment-effects.md
      - methods/symbolic.md
  - Extending:
      - extending/tutorial.md
      - extending/how-to.md
  - benchmarks.md
  - reference.md
