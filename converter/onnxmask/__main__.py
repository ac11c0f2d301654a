from onnxmask.cli import main

main()
