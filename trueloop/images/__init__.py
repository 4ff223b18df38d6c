"""Reading and augmenting images, and the models of the `images` task."""
