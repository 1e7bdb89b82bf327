# Your own images, at data.root. Nothing is downloaded.
name: folder
