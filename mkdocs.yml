site_name: looseknit
site_description: Train one model on machines that are slow to reach, unreliable, or may not share data.
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

hooks: [sitegen/hooks.py]
watch: [README.md, CHANGELOG.md, examples]

plugins:
  - search
  - offline  # the site also works from a folder, with no server
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [sitegen/signatures.py]
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # as on GitHub

# sitegen/hooks.py writes changelog.md and source/, and puts pages under commands.md and python.md.
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - Train with your own code:
          - own-loop.md
          - steps.md
          - from-ddp.md
          - integrations.md
          - replicas.md
          - own-task.md
      - Train from files:
          - lm.md
          - text.md
          - images.md
          - tables.md
          - tracks.md
      - Train on several machines:
          - clusters.md
          - internet.md
          - slurm.md
          - remote.md
      - Train without sharing data:
          - consortium.md
          - federated.md
          - federated-server.md
          - federated-tables.md
          - federated-checks.md
          - privacy.md
      - Predict clicks and ratings:
          - fm.md
          - fm-updates.md
          - fm-serving.md
          - fm-sklearn.md
          - fm-clusters.md
      - Watch, mend and use a run:
          - status.md
          - faults.md
          - troubleshooting.md
          - reports.md
          - predicting.md
  - Reference:
      - commands.md
      - python.md
      - Options and formats:
          - training.md
          - strategies.md
          - hub.md
          - data.md
          - run-folder.md
          - fm-solvers.md
          - fm-formats.md
          - difacto.md
      - Examples: source/examples/index.md
      - glossary.md
      - changelog.md
  - How it works:
      - choosing.md
      - gossip.md
      - networks.md
      - core.md
      - architecture.md
      - benchmarks.md
