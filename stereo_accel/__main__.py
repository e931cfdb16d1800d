from stereo_accel.cli import main

main()
