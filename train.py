"""Learn an object from unlabeled images. See `python train.py --help`."""

from hcm_torch.cli.train import main

if __name__ == "__main__":
    main()
