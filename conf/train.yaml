# Types and defaults come from the dataclasses in hcm_torch/config/ and hcm_torch/runs/config.py.
defaults:
  - train_schema
  - data: demo
  - learn: default
  - evidence: edges
  - override hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null  # the command manages its own output directory
  run:
    dir: .
  help:
    template: |
      Learn an object from about a dozen unlabeled images of it.
      Writes model.pt, summary.json and report.html. Installed, the command is hcm-train.

      Examples
        python train.py                                        generated demo images; needs no data
        python train.py data=folder data.root=IMAGES out=RUN   your own images
        python train.py data=weizmann evaluate=true            the paper's horses, and their score
        python train.py data=caltech101 data.category=butterfly
        python train.py -m seed=0,1,2 data=weizmann learn=default,paper    a sweep, with a table and a plot

      Common keys
        data=NAME            demo, folder, weizmann or caltech101
        data.root=PATH       the image directory, or the location of a named set; needs no extra quoting
        data.train_count=N   how many images to learn from; data.draw=K takes another seeded draw of them
        out=DIRECTORY        the output directory; by default a new one under outputs/
        overwrite=true       replace an earlier run in that directory
        evaluate=true        also score the model against ground-truth masks, and write metrics.json
        search.rotation=180  the object may lie at any angle
        learn.root=1         use the second-best hypothesis, if the wrong object was learned
        learn=paper          the paper's literal settings
        evidence=dinov2      use pretrained features beside edges; needs the dinov2 extra
        device=cpu           auto, cpu, cuda or cuda:1
        seed=N               the same seed on the same device gives the same model

      --cfg job lists every key with its value, and --hydra-help lists the other flags.
      Exit status: 0 success; 3 finished, but some files were unreadable; any other value is a failure.
