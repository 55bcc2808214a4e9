# The project runs from its own folder, so only the package's dependencies are installed.
name: mlflow-conformal
channels:
  - conda-forge
dependencies:
  - python>=3.11,<3.14
  - pip
  - pip:
      - click>=8.1
      - cloudpickle>=3.0
      - joblib>=1.3
      - lazy-loader>=0.4
      - matplotlib>=3.8
      - mlflow>=3.0,<4
      - numba>=0.60
      - numpy>=1.26
      - packaging>=23
      - pandas>=2.2
      - pyarrow>=15
      - python-calamine>=0.12
      - pyyaml>=6
      - requests>=2.28
      - scikit-learn>=1.6
      - scipy>=1.11
