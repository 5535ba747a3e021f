"""Run the demo."""

from jaxuplift.demo import main

if __name__ == "__main__":
    main()
