"""Loading of the images to audit, their labels and the class names."""
