def is_on_device(X):
    return False
