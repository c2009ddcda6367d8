# Ships this checkout's code with the job. Paths are relative to the repository's root.
# The nodes provide the libraries: cluster.yaml installs them.
working_dir: pipelines
py_modules: [src/prefixscore]
excludes: [__pycache__]
