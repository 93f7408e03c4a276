"""The server that analysts connect to, and its worker processes."""
