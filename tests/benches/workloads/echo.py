class Echo:
    def echo(self, value: object) -> object:
        return value

    echo_buffer = echo
