"""`python -m depth_completion_ros` is the `depth-completion` command."""

from depth_completion_ros.cli.main import main

if __name__ == "__main__":
    main()
