"""The pipeline that every batch command shares, apart from Ray. Start reading at `job.py`."""
