site_name: funcnn
theme: readthedocs
nav:
  - index.md
  - models.md
  - importing.md
  - choosing.md
  - porting.md
  - layers.md
  - attention.md
  - training.md
  - optimizers.md
  - schedules.md
  - data.md
  - sharding.md
  - accelerators.md
  - checkpoints.md
  - buckets.md
  - fp8.md
  - pretrained.md
  - generation.md
  - decoders.md
  - experts.md
  - chat.md
  - fp8-checkpoints.md
  - hub.md
  - performance.md
  - architecture.md
  - reference.md
  - scoreboard-operators.md
  - scoreboard-architectures.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
