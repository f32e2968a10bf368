"""The bytes under the formats: local files, zip files and their versions."""
