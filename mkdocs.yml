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
  - Start: [index.md, concepts.md, hardware.md, from-accelerate.md, from-mindspeed.md]
  - Train:
      [run-files.md, data.md, training.md, trainers.md, loading.md, adapters.md, optimizers.md, post-training.md,
       checkpoints.md, clusters.md, notebooks.md]
  - Parallelism: [sizes.md, sharding.md, tensor.md, experts.md, long-context.md, pipeline.md]
  - Speed: [kernels.md, low-precision.md, measuring.md, ascend.md, performance.md]
  - Commands: [planning.md, verify.md, doctor.md]
  - Reference: [api.md, arguments.md, files.md, supported-models.md, troubleshooting.md, glossary.md]
  - Extend: [new-models.md, extending.md, architecture.md, forward.md, development.md]
