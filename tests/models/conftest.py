def pytest_addoption(parser):
    parser.addoption("--sdxl", action="store_true", help="Export SDXL's true architecture too.")
