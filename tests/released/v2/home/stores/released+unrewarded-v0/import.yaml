# To repeat this import: offline-rl import --config FILE --force
format_version: 1
name: released/unrewarded-v0
files:
- /project/logs/plant1.csv
reward: none
