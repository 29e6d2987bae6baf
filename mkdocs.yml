# Zensical reads this file.
site_name: vecenv
site_description: Train Stable-Baselines3 agents sooner, to the same weights
theme:
  font: false
  features: [content.code.copy, navigation.sections]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [build/api]
          options:
            docstring_style: sphinx
            docstring_options: {warnings: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
markdown_extensions: [tables, pymdownx.superfences, {toc: {permalink: true}}]
validation:
  anchors: warn
nav:
  - index.md
  - Tasks: [faster.md, simulators.md, resume.md, spaces.md, deploy.md, old-files.md, cluster.md, recipes.md]
  - Reference:
      [drop-in.md, backends.md, native.md, layers.md, collector.md, hooks.md, formats.md, troubleshooting.md,
       performance.md, architecture.md, api.md]
