# For `dagster dev`. CRAFTLINE_EXPERIMENT chooses the experiment; the default is `demo`.
load_from:
  - python_module:
      module_name: pipeline.definitions
      location_name: craftline
