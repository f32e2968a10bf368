# The Theano environment. scripts/in-env builds it; `conda env create -f environment.yml` does too.
name: gpuslab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - theano=1.0.5
  - pygpu=0.7.6
  - numpy<1.24     # Theano uses aliases that NumPy 1.24 removed
  - setuptools<80  # Theano imports pkg_resources
  - pocl           # an OpenCL device on any CPU
  - clblast        # dot and convolution on OpenCL
  - h5py
  - mpi4py
  - mpich
  - seaweedfs      # an S3 server for the tests
  - pip
  - pip:
      - numpy<1.24
      # gpuslab's dependencies
      - charset-normalizer
      - click
      - filelock
      - google-crc32c
      - humanfriendly
      - imagecodecs
      - isal
      - natsort
      - numcodecs
      - nvidia-ml-py
      - packaging
      - pillow
      - platformdirs
      - psutil
      - tabulate
      - tifffile
      - tqdm
      # its extras
      - gcsfs
      - hdf5plugin
      - ipywidgets
      - matplotlib
      - s3fs
      - tenacity
      # the examples, the notebooks, the benchmarks and the tests
      - dask
      - hypothesis
      - import-linter
      - jupyterlab
      - keras==2.2.4
      - lasagne
      - mypy
      - netcdf4
      - pytest
      - pytest-timeout
      - ruff
      - scikit-image
      - scikit-learn
      - tables
      - tensorstore
      - types-psutil
      - types-tabulate
      - types-tqdm
      - xarray
      - zarr
