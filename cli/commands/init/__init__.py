"""`keelmq init`: `folder` says which files a cluster gets, and `new_files` writes them."""
