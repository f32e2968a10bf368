# The loaders that gpuslab is measured against need a newer Python than Theano allows.
name: gpuslab-peers
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu
  - seaweedfs
  - pip
  - pip:
      - annbatch
      - grain
      - obstore
      - s3fs
      - tensorstore
      - xarray
      - xbatcher
      - zarr>=3
      - zarrs
      # gpuslab's and the benchmarks' own dependencies
      - filelock
      - google-crc32c
      - h5py
      - humanfriendly
      - isal
      - natsort
      - numcodecs
      - nvidia-ml-py
      - psutil
      - scikit-image
      - tabulate
      - tenacity
      - tqdm
