def faults(records):
    return []


def write_table(*a):
    pass
