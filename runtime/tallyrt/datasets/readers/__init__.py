"""One module for each label format. To add a format, write its module and list it in `registry.DATASET_FORMATS`."""
