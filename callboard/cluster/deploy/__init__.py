"""Teams that outlive the program that launched them: releases, and shipping their code."""
