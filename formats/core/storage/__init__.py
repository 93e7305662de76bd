"""Files and folders on a disk or in an object store: reading, writing, locking, and publishing them whole."""
