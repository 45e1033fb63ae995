"""What onnxruntime does to a graph before a plugin sees it, and plugins have come to rely on."""
