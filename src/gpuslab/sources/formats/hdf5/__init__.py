"""HDF5, and the formats built on it. Importing any module here imports h5py."""
