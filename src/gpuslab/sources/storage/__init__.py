"""The bytes under the formats: local files, zip files, stores, URLs and their versions."""
