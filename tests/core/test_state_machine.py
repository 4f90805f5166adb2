from kvplug.testing.stateful import SETTINGS, ServiceMachine

TestService = ServiceMachine.TestCase
TestService.settings = SETTINGS
