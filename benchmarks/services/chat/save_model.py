"""`save_model.py MODEL DIRECTORY` saves a SmolVLM that processes an image as one tile, which is many times faster."""

import sys

from transformers import AutoModelForImageTextToText, AutoProcessor

name, directory = sys.argv[1:]
AutoProcessor.from_pretrained(name, do_image_splitting=False, size={"longest_edge": 512}).save_pretrained(directory)
AutoModelForImageTextToText.from_pretrained(name, dtype="float32").save_pretrained(directory)
