"""Detection in images of any size, the files of --predict, and ONNX."""
