# Types and defaults come from the dataclasses in hcm_torch/runs/config.py.
defaults:
  - infer_schema
  - data: null
  - override hydra/job_logging: none
  - _self_

hydra:
  output_subdir: null  # the command manages its own output directory
  run:
    dir: .
  help:
    template: |
      Find, parse and segment a learned object in images.
      Writes results.jsonl, masks/, instances/ and report.html. Installed, the command is hcm-infer.

      Examples
        python infer.py ckpt=RUN                                        the test split of the set it was learned from
        python infer.py ckpt=RUN data=folder data.root=IMAGES out=OUT   your own images
        python infer.py ckpt=RUN data=folder data.root=IMAGES landmarks=clicked.json export.csv=true
        python infer.py -m ckpt=RUN data=folder data.root=IMAGES shard=1/2,2/2 out=SHARDS

      Common keys
        ckpt=PATH            model.pt, or the directory that contains it
        data.root=PATH       a directory of images, or one image; needs no extra quoting
        data.masks=PATH      ground-truth masks for those images, to write metrics.json
        data.split=NAME      test, val or untuned, for weizmann
        out=DIRECTORY        the output directory; by default a new one under outputs/
        overwrite=true       replace an earlier run in that directory
        resume=true          finish an interrupted run in that directory
        search.count=1       the object is known to be present: report the best parse
        search.rotation=180  the object may lie at any angle
        search.smallest=0.05 also find objects down to this fraction of the image's longer side
        classes=[cow,null]   a name for each component of the model; equal names join them, and null drops one
        landmarks=PATH       LabelMe or TPS points to transfer to every detection: a file, a directory, or a,b
        export.coco=true     also export.coco_polygons, .csv, .tps, .labelme, .yolo, .cutouts and .crops
        export.scale=0.004   units per pixel, for the measurements in the CSV and TPS files
        shard=2/8            process the second of eight shards; hcm-merge merges them
        device=cpu           auto, cpu, cuda, cuda:1, or all for every visible GPU

      --cfg job lists every key with its value, and --hydra-help lists the other flags.
      Exit status: 0 success; 3 finished, but some files were unreadable; any other value is a failure.
