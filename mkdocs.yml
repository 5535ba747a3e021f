site_name: jaxuplift
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/tools/hooks.py]
exclude_docs: |
  tools/
  *.ipynb
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
nav:
  - Home: index.md
  - Tutorials:
      - tutorials/geo_test.md
      - tutorials/policy.md
      - tutorials/study.md
  - Guides:
      - assumptions.md
      - data.md
      - panels.md
      - budgets.md
      - evaluation.md
      - strata.md
      - large.md
      - scale.md
      - choosing.md
      - jax.md
      - troubleshooting.md
  - Reference:
      - api.md
      - method.md
      - accuracy.md
      - performance.md
      - CHANGELOG.md
  - Contributors:
      - contributing.md
      - files.md
