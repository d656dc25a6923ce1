from ..op import Op

RECORDS: list[Op] = []
