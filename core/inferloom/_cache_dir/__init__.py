"""`cache_dir`: pages of the prefix cache as files, which outlive the process."""
