"""Tables of which tensor plays which role."""
