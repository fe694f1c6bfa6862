"""Copy detection: finds edited copies of an image and rejects similar images. See docs/copies.md."""
