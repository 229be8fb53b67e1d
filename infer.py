"""Find, parse and segment a learned object in images. See `python infer.py --help`."""

from hcm_torch.cli.infer import main

if __name__ == "__main__":
    main()
