"""The components that come with the package. Each module is named after the one component that it defines."""
