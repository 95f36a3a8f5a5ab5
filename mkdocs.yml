site_name: fsdp-factory
use_directory_urls: false # so that the built site also opens from a folder

theme:
  name: readthedocs
  highlightjs: false # it would come from another host
  navigation_depth: 2
extra_css: [site.css]
markdown_extensions:
  - codehilite: { noclasses: true, guess_lang: false }
  - toc: { permalink: true }

# Under --strict, each warning fails the build.
validation:
  omitted_files: warn
  not_found: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - index.md
      - concepts.md
      - from-mindspeed.md
      - from-accelerate.md
  - Train:
      - run-files.md
      - data.md
      - training.md
      - trainers.md
      - loading.md
      - adapters.md
      - optimizers.md
      - post-training.md
      - checkpoints.md
      - clusters.md
      - notebooks.md
  - Lay out:
      - sizes.md
      - planning.md
      - verify.md
      - sharding.md
      - tensor-and-expert.md
      - long-context.md
      - pipeline.md
  - Devices and speed:
      - hardware.md
      - doctor.md
      - ascend.md
      - kernels.md
      - low-precision.md
      - measuring.md
      - performance.md
  - Look up:
      - api.md
      - arguments.md
      - files.md
      - supported-models.md
      - troubleshooting.md
      - glossary.md
  - Extend:
      - extending.md
      - architecture.md
      - forward.md
      - development.md
