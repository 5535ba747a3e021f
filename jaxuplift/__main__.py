"""Run the demo."""

from jaxuplift.edges.demo import main

if __name__ == "__main__":
    main()
